"""The parts of the kit that only attention uses."""
