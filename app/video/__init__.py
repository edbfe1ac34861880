"""Video files, which need the `video` extra. Nothing else imports PyAV."""
