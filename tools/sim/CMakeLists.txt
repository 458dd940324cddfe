tilepipe_add_tool(sim call.cpp comparison.cpp engine.cpp launch.cpp node.cpp partitions.cpp timeline.cpp)
