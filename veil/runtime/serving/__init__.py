"""What the front ends share that serve other programs."""
