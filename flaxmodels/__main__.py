from flaxmodels.cli import main

main()
