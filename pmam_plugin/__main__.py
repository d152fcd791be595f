from pmam_plugin.cli import main

main()
