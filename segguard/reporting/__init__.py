"""The output formats of a report: console, Markdown, JUnit XML and HTML."""
