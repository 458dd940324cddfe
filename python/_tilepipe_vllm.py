"""The entry point that vLLM loads.

Without VLLM_PLUGINS, vLLM loads every plugin that is installed. This module lies outside the
package, so that tilepipe is not even imported unless that variable names it.
"""

import logging
import os


def register() -> None:
    if "tilepipe" not in os.environ.get("VLLM_PLUGINS", "").split(","):
        return
    try:
        from tilepipe import _vllm

        _vllm.install()
    except Exception as error:  # Whatever it is, vLLM can serve without us.
        logging.getLogger("vllm.tilepipe").warning(
            "tilepipe: steps aside, as it cannot attach to this vLLM: %r", error
        )
