"""What would start now, and where the nodes have capacity."""
