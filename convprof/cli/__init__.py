"""One thin command per file. Heavy imports wait inside the commands, to keep --help quick."""
