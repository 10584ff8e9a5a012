"""The programs that are compared. Each runs in a process of its own, and imports only its own library."""
