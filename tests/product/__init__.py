"""What a user meets: the command, the wheel and the examples."""
