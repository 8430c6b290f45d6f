"""Every format of log, and finding the task in it. It gives episodes."""
