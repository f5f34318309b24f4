"""The passes, one a file. `compiler_plugin.pipeline` puts them in order."""
