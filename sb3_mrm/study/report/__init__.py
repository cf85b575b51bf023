"""From a folder's finished runs to statistics, tables, figures and the report."""
