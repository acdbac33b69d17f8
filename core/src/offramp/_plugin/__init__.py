"""What plugins implement, and how they are found. `offramp.sdk` is the public face."""
