"""Times the schedules of layers on this machine, and records the winners."""
