"""From a file to one frozen `Config`, or to an error that says what is wrong and where."""
