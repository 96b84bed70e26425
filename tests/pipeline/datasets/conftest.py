from dataset_fixtures import builder, server, write_format  # noqa: F401
