"""Shape and dtype rules that check a payload before it reaches the library."""
