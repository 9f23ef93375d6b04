"""One module for each data source. The module's name is the value of `data.source`."""
