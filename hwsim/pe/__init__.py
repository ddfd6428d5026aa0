"""Users' own PEs: Python functions of codes, and Verilog modules as gate netlists."""
