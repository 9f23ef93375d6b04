"""The HTML report, with its charts and exports, for the pipeline and for `audit`."""
