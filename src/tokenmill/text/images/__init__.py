"""From the image parts of a conversation to pictures. Pillow is imported only when there is one."""
