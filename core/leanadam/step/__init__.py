"""One step for every rule and gradient mode, and the reports on what it keeps."""
