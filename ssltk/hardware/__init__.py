"""The machine: its devices, their precisions, its cores, and the other processes of a run."""
