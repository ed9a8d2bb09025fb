from nce_lm.cli.app import main

if __name__ == "__main__":
    main()
