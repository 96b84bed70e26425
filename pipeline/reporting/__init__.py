"""Text, tables, drawings, the report and the explanation of one image."""
