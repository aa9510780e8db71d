"""What is behind `nibble inspect`. It knows none of the plugin's rules: it asks the plugin, and reads its log."""
