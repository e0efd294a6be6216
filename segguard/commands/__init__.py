"""One module for each command. The CLI, the callback, the pytest fixture and the Action call these."""
