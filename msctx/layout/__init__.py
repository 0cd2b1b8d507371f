"""How a job is spread over its ranks: the mesh, the layers of each stage, and the Layout that search varies."""
