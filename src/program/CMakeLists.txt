tilepipe_add_part(program chain_parts.cpp chains.cpp decode.cpp decode_stages.cpp expert_staging.cpp
                  experts.cpp first_use_check.cpp layers.cpp lowering.cpp prepared_call.cpp
                  recent_call.cpp relocation.cpp staging.cpp)
