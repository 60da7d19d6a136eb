pytest_plugins = ["warpsmith.testing"]
