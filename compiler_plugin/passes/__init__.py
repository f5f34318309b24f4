"""The passes, one a file, and their helpers. `compiler_plugin.pipeline` puts them in order."""
