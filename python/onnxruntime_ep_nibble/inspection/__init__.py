"""What is behind `nibble inspect`. It knows none of the plugin's rules: it loads the model and reads the log."""
