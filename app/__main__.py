from hopmix.app.cli import main

raise SystemExit(main())
