from rcnn.cli.main import main

main()
