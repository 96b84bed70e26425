"""Settings, data structures, errors, devices and threads."""
