"""The row `multikueue`: one dashboard on a generated MultiKueue manager and its four workers."""
