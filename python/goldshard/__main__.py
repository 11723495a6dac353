from goldshard._program import main

main()
