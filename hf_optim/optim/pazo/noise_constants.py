"""The numbers that define the noise. Changing one would change how every stored run resumes."""

# A counter times STEP goes through two rounds of xor-shift and multiply. Each factor is odd and below 2^31, so that a
# product with 32 bits fits a signed 64-bit integer.
STEP = 0x61C88647
MIXERS = (0x21F0AAAD, 0x735A2D97)
# With s the centred sum of the hash's four bytes, LINEAR·s + CUBIC·s³ has a normal number's first five moments.
LINEAR = 0.00642104061
CUBIC = 5.77395428e-09
