"""One module for each command. Services combine the lower packages, return records and never print."""
