"""Build with `sphinx-build -W docs docs/_build`."""

from importlib.metadata import version as installed_version

project = "pymc-allocations"
release = installed_version(project)
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
default_role = "literal"
myst_heading_anchors = 3
autodoc_typehints = "none"
napoleon_use_ivar = True
html_theme = "pydata_sphinx_theme"
html_show_copyright = False
