"""The settings schema, its loader, and the settings files of the papers."""
