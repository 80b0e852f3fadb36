"""How much memory a rank needs: measured on a device, or worked out from shapes."""
