"""The writers of other runtimes' formats, their readers, and the check that they agree with the checkpoint."""
