from tests.zoo.workspace import command, folder  # noqa: F401
