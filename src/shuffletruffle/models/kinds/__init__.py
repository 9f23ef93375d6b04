"""One module per kind of network. `network.kind` in params.yaml is the module's name."""
