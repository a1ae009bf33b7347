from kernelexec.cli.main import main

main()
