"""Plain Python: no Django and no I/O."""
