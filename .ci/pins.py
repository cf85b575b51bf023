"""Print the installed versions as a pip constraints file. A pin is skipped on Pythons too old for it."""

from importlib.metadata import distributions

from packaging.specifiers import SpecifierSet
from packaging.version import Version

print("# The tested versions. Written by `make pins`.")
for package in sorted(distributions(), key=lambda each: each.name.lower()):
    if package.name not in ("sb3-mrm", "pip", "setuptools", "tfp-nightly"):  # Nightly builds get deleted.
        pythons = SpecifierSet(package.metadata.get("Requires-Python", ""))
        marker = "" if "3.10.13" in pythons else '; python_version >= "3.11"'
        print(f"{package.name}=={Version(package.version).public}{marker}")
