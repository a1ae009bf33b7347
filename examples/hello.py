"""Prints and plots in a fresh sandbox."""

import kernelexec

result = kernelexec.run("""
import matplotlib.pyplot as plt

squares = [n * n for n in range(10)]
print("The sum of the squares is", sum(squares))
plt.plot(squares)
plt.show()
""").raise_for_status()

print(result.output, end="")
print("Saved", result.images[0].save("kernelexec-output"))
