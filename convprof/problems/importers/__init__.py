"""Other tools' formats, one to a file. Each only translates: the shared validator judges what comes out."""
