"""What Kueue's scheduler would decide, as pure functions of records. This package contains no message text."""
