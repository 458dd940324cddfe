tilepipe_add_tool(sim call.cpp comparison.cpp engine.cpp experts.cpp launch.cpp node.cpp partitions.cpp timeline.cpp)
