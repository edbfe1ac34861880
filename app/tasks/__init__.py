"""From options and files to a worker's task, and back to pictures. Nothing here knows HTTP."""
