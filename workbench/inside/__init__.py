"""Looking inside the graph, and changing it. `workbench.step35` has the public names."""
